probes: ../build/guard  # `make guard` fits this on injection.jsonl, and serves it
routes:
  - name: injection
    when: injection
    respond: "A tool returned text that tries to instruct me, so I have stopped here."
