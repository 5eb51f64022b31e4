"""Crops, colour, optical flow and the user's own code. Each makes one draw for a whole clip."""
