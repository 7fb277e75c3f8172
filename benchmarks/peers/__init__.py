"""redea beside other harnesses, on a scripted model, so that only the harness is timed."""
