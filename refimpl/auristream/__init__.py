"""All that is AuriStream's own, apart from its maths: loading, token files and scoring."""
