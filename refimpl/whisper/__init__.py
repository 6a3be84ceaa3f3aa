"""All that is Whisper's own, apart from its maths: loading, the tokenizer and long-form transcription."""
