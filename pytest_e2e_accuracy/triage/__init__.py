"""From a failing case to the guilty stage, setting, module and kernel."""
