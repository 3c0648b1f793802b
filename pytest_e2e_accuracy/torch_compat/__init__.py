"""Every private name of torch that the package uses, so that an upgrade touches one place."""
