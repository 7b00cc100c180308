"""What `learning-rate-zero` and `schedule-misfits-run` share."""

# A correct schedule may be off by its first and its last step, in which its learning rate is zero.
END_STEPS = 2


def rebuild_scheduler(steps: int | None) -> str:
    """The fix for a scheduler of the wrong length."""
    length = f"num_training_steps={steps}" if steps else "num_training_steps"
    return f"Build the scheduler with {length}{',' if steps else ' set to'} the number of optimizer steps in the run"
