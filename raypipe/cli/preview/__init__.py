"""`raypipe preview`: what a model will see, as one self-contained HTML page."""
