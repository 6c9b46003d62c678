"""The typed front end: flat `arrays`, `nested` ones and `tensors`. `catalogue` names them all."""
