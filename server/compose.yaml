# docker compose -f server/compose.yaml up
# The containers have only the socket directory in common. For GPU pools, add `gpus: all` to each.
x-ipcmem: &ipcmem
  build: {context: .., dockerfile: server/Containerfile}
  volumes: ["sockets:/run/ipcmem"]
  network_mode: none

services:
  daemon:
    <<: *ipcmem
    mem_limit: 4g  # host and pinned pools are charged here

  producer:
    <<: *ipcmem
    depends_on: [daemon]
    command:
      - python
      - -c
      - |
        import numpy, ipcmem
        ipcmem.connect(timeout=30).queue("frames").put(numpy.ones((1080, 1920, 3), "uint8"))

  consumer:
    <<: *ipcmem
    depends_on: [daemon]
    command:
      - python
      - -c
      - |
        import ipcmem
        print(ipcmem.connect(timeout=30).queue("frames").get().sum())

volumes:
  sockets:
