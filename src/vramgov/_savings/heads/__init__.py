"""Output layers whose logits are never whole: what reduces them runs tile by tile."""
