"""What every other layer may use: errors, settings, Driver and discovery."""
