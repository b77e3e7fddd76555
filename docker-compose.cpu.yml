# What docker-compose.yml adds to its servers by default.
services:
  server: &cpu
    build: {target: cpu}
    environment:
      LONGREACH_DEVICE: # passed on only if it is set

  replica: *cpu
