"""What the `classification` and `seq2seq` dialects share: each row pairs an input with its answer."""
