"""Do one task on one machine. This file imports nothing, so that the runner stands alone."""
