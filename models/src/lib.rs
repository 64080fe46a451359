//! Fused trainable layers, GPT-2, Llama and text data for Girandole pipelines.
