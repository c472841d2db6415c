"""An ordinary small model as the drafter. It shares only its vocabulary with the target."""
