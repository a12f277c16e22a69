"""Players, phases and the pure step."""
