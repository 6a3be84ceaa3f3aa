"""What transcription needs whichever model does it."""
