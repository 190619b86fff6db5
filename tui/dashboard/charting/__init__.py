"""From numbers to lines of text: scales, the guard around plotext, and whole charts."""
