"""`python -m neuron_loader`, the same as `neuron-prep`."""

from neuron_loader.cli.main import main

if __name__ == "__main__":
    main()
