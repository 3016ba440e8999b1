// A model with one float32 input and one float32 output. One thread uses a Model at a time.
#pragma once

#include <memory>
#include <stdexcept>
#include <vector>

#include "libmodel.h"

class Model {
public:
    // `threads` includes the caller's. With 0, LUTHIER_NUM_THREADS or the number of usable fast cores decides.
    explicit Model(int threads = 0) {
        luthier_options options{};
        options.size = sizeof options;
        options.threads = threads;
        model_context *context;
        luthier_error error;
        if (model_open(&options, &context, &error) != 0) throw std::runtime_error(error.message);
        context_.reset(context);
    }

    std::vector<float> run(const std::vector<float> &values) {
        luthier_tensor input = model_inputs(nullptr)[0], output = model_outputs(nullptr)[0];
        std::vector<float> result(output.bytes / sizeof(float));
        input.data = const_cast<float *>(values.data());  // inputs are only read
        input.bytes = values.size() * sizeof(float);
        output.data = result.data();
        luthier_error error;
        if (model_run(context_.get(), &input, 1, &output, 1, &error) != 0) throw std::runtime_error(error.message);
        return result;
    }

private:
    std::unique_ptr<model_context, decltype(&model_close)> context_{nullptr, model_close};
};
