"""Every flag, by topic. A field `some_name` is the flag `--some-name` and the variable `BATON_SOME_NAME`."""
