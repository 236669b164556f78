"""Where a job runs. `choice.open_fleet` is the way in."""
