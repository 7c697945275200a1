"""What a program means: syntax, types, tensor IR and the rules that it must obey."""
