"""The part that runs where requests arrive: in each API server, or in the program that made a `RoutedLLM`."""
