"""Fine-tunings of public pretrained models, healthy and with the faults that are usual there."""
