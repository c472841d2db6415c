"""What a target and its drafter would take, and fitting what the flags leave open to the free memory."""
