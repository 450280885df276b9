"""Conversion to float16 or bfloat16, with as few nodes as possible left in float32."""
