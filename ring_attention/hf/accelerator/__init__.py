"""accelerate with a ring in the place of a device. `notes` alone imports without accelerate."""
