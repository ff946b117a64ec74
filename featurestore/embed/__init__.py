"""From slides and encoders to Arrow batches, without Ray or Lance."""
