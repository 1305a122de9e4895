"""Makes a batch's gradients within the memory that is available."""
