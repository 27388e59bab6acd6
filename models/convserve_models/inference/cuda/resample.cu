// Crops, resamples and turns a batch of images, one thread for each output pixel.
// The filters, and the rounding between the two passes, are those of the CPU's resizer and Pillow.
// CHANNELS, WIDTH, HEIGHT and BICUBIC are defined when it is compiled.

struct Order {
    const unsigned char* pixels;
    int pitch, width, height;
    float left, crop_width, top, crop_height;
    int transpose, mirror, flip;
};

// The source pixels that one output pixel covers along one axis.
struct Taps {
    float center, shrink;
    int first, end;

    __device__ Taps(int output, int outputs, float start, float length, int side) {
        const float scale = length / outputs, stretch = fmaxf(scale, 1.0f);
        const float support = (BICUBIC ? 2.0f : 1.0f) * stretch;
        center = start + (output + 0.5f) * scale;
        shrink = 1.0f / stretch;
        first = max(int(center - support + 0.5f), 0);
        end = min(int(center + support + 0.5f), side);
    }

    __device__ float weight(int source) const {
        const float x = fabsf(source + 0.5f - center) * shrink;
        if (!BICUBIC) return fmaxf(1.0f - x, 0.0f);
        if (x < 1.0f) return (1.5f * x - 2.5f) * x * x + 1.0f;
        return x < 2.0f ? ((-0.5f * x + 2.5f) * x - 4.0f) * x + 2.0f : 0.0f;
    }
};

__device__ float to_byte(float value) { return fminf(fmaxf(floorf(value + 0.5f), 0.0f), 255.0f); }

extern "C" __global__ void resample(const Order* orders, unsigned char* batch) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= WIDTH * HEIGHT) return;
    const Order order = orders[blockIdx.y];

    const int column = order.mirror ? WIDTH - 1 - pixel % WIDTH : pixel % WIDTH;
    const int row = order.flip ? HEIGHT - 1 - pixel / WIDTH : pixel / WIDTH;
    const bool turned = order.transpose;
    const Taps across(turned ? row : column, turned ? HEIGHT : WIDTH, order.left, order.crop_width, order.width);
    const Taps down(turned ? column : row, turned ? WIDTH : HEIGHT, order.top, order.crop_height, order.height);

    float sum[CHANNELS] = {}, total = 0.0f;
    for (int y = down.first; y < down.end; ++y) {
        const unsigned char* line = order.pixels + (long long)y * order.pitch;
        float line_sum[CHANNELS] = {}, line_total = 0.0f;
        for (int x = across.first; x < across.end; ++x) {
            const float weight = across.weight(x);
            for (int c = 0; c < CHANNELS; ++c) line_sum[c] += weight * line[x * CHANNELS + c];
            line_total += weight;
        }
        const float weight = down.weight(y);
        for (int c = 0; c < CHANNELS; ++c) sum[c] += weight * to_byte(line_sum[c] / line_total);
        total += weight;
    }
    unsigned char* output = batch + ((long long)blockIdx.y * WIDTH * HEIGHT + pixel) * CHANNELS;
    for (int c = 0; c < CHANNELS; ++c) output[c] = (unsigned char)to_byte(sum[c] / total);
}
