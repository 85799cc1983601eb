"""Between text and tokens: chat formats, the tokenizer, the detokenizer, parsers and grammars."""
