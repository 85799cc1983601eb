"""Several ranks as one worker: their process groups, and the channel that keeps them in step."""
