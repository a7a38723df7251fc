"""Results and traces, rendered for people and for other tools."""
