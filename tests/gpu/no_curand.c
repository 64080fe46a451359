// Stands in for cuRAND, which PyTorch's packages lack. candle makes a generator with each device, but training never
// draws from it.

#define SUCCEEDS(name)                                                                                                 \
    int curand##name(void) { return 0; }
// CURAND_STATUS_NOT_INITIALIZED.
#define FAILS(name)                                                                                                    \
    int curand##name(void) { return 101; }

int curandCreateGenerator(void** generator) {
    *generator = generator;
    return 0;
}

SUCCEEDS(DestroyGenerator)
SUCCEEDS(SetPseudoRandomGeneratorSeed)
SUCCEEDS(SetStream)
FAILS(GenerateNormal)
FAILS(GenerateNormalDouble)
FAILS(GenerateUniform)
FAILS(GenerateUniformDouble)
