"""Evidence for `bad-load`: skipped keys, an optimizer left behind, and the first loss."""
