"""`StepMonitor` reads each step's values from the device once, and passes them to the other modules here."""
