"""Several jobs on one machine that all want the same batches."""
