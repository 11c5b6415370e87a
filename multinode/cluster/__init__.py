"""Who am I, how do we meet, is everyone alive, and were we told to stop."""
