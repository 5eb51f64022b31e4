"""What feeds a training loop, with no Ray inside: order, batches, and a torch Dataset."""
