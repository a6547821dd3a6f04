"""`ring-attention finetune`, as a script.

torchrun --nproc-per-node 8 scripts/finetune.py Qwen/Qwen3-0.6B chats.jsonl --out tuned
"""

from ring_attention.cli.finetune import finetune as main

if __name__ == "__main__":
    main()
