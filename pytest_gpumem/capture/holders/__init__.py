"""Find what keeps an allocation alive."""
