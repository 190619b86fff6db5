"""Every private torch API and every patch. Each is looked up lazily, and may be missing."""
