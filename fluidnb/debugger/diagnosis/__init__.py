"""Why right rules give bad gradients, a file for each cause. `diagnosing` is the way in."""
