# DeepSeek-V3.2 on two hosts of eight H200s: one prefills and runs the router, the other decodes.
# docs/deployment.md has the commands and the memory arithmetic. This recipe has not run on such hosts.
name: baton-v32

x-environment: &environment
  BATON_CLUSTER_SECRET: ${BATON_CLUSTER_SECRET:?set it to the same long random string on both hosts}
  BATON_HOST: ${HOST_ADDRESS:?set it to the address of this host on the private network}

x-part: &part
  image: baton:gpu
  pull_policy: never
  network_mode: host # NIXL picks its own ports, and RDMA needs the host's devices
  restart: unless-stopped
  stop_grace_period: 40s # longer than --drain-seconds
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

# The cache hands its memory to the worker's ranks by CUDA IPC.
x-on-gpus: &on-gpus
  <<: *part
  pid: host
  ipc: host
  ulimits: { memlock: -1 }
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

x-probe: &probe
  interval: 5s
  timeout: 5s
  start_period: 1h # to read the weights and compile kernels

services:
  cache:
    <<: *on-gpus
    build: { context: .., dockerfile: deploy/Dockerfile } # the image of every part
    command: cache --port 8200
    environment:
      <<: *environment
      UCX_NET_DEVICES:
    devices: [/dev/infiniband]
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import socket; socket.create_connection(('${HOST_ADDRESS}', 8200))"]

  worker:
    <<: *on-gpus
    command: >-
      worker --role ${ROLE:?set it to prefill or decode} --port 8100 --cache ${HOST_ADDRESS}:8200
      --router http://${ROUTER_ADDRESS:?set it to the HOST_ADDRESS of the host that runs the router}:8000
      --model /model --served-model-name deepseek-ai/DeepSeek-V3.2
      --device cuda --tensor-parallel-size 8
    environment: *environment
    volumes:
      - ${MODEL_FOLDER:?set it to the folder of the checkpoint}:/model:ro
      - kernels:/home/baton/.cache
    depends_on:
      cache: { condition: service_healthy }
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://${HOST_ADDRESS}:8100/health')"]

  router:
    <<: *part
    profiles: [router]
    command: router --port 8000
    environment:
      <<: *environment
      BATON_API_KEY:
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://${HOST_ADDRESS}:8000/health')"]

volumes:
  kernels:
