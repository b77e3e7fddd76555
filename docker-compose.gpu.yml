# What docker-compose.yml adds to its servers with HARDWARE=gpu in .env.
# A rank takes all of a GPU's memory. A server's ranks take the first of its CUDA_VISIBLE_DEVICES.
x-gpu: &gpu
  build: {target: gpu}
  shm_size: 8gb # NCCL's buffers between ranks outgrow Docker's 64 MB; only what is used takes memory
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

x-environment: &environment
  LONGREACH_DEVICE: cuda
  CUDA_DEVICE_ORDER: PCI_BUS_ID # as nvidia-smi numbers them

services:
  server:
    <<: *gpu
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${SERVER_GPU:-0,1,2,3,4,5,6,7} # CUDA ends the list at the first that is missing

  replica:
    <<: *gpu
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${REPLICA_GPU:-1}
