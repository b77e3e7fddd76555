"""HTTP/1.x connections: accepting them, timing them out, and closing them at shutdown."""
