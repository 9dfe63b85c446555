"""The model: loading, the seeded sampler and the learner."""
