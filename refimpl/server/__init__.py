"""OpenAI's audio API over one model. docs/server.md describes it."""
