"""All that is Voxtral's own, apart from its maths: loading, the tokenizer, chat and transcription."""
