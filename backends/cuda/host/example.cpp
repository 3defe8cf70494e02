// Runs the model once, on files of raw bytes.
//
//   nvcc -std=c++20 -O2 -arch=native model.cu example.cpp -o example
//   ./example weights.bin INPUT... OUTPUT...

#include <iostream>
#include <iterator>

#include "qcc_model.h"

static std::vector<char> read_input(const char* path, const qcc::Port& port) {
    std::ifstream file(path, std::ios::binary);
    std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
    if (!file || bytes.size() != port.bytes) {
        throw std::runtime_error(std::string(path) + " should hold the " + std::to_string(port.bytes) + " bytes of " + port.type);
    }
    return bytes;
}

int main(int count, char** arguments) try {
    const qcc::Description description = qcc_describe_model();
    if (std::size_t(count) != 2 + description.inputs.size() + description.outputs.size()) {
        std::cerr << "usage: " << arguments[0] << " weights.bin INPUT... OUTPUT...\n";
        for (const qcc::Port& port : description.inputs) std::cerr << "  input " << port.name << ": " << port.type << "\n";
        for (const qcc::Port& port : description.outputs) std::cerr << "  output " << port.name << ": " << port.type << "\n";
        return 2;
    }
    qcc::Model model(description, arguments[1]);

    char** path = arguments + 2;
    std::vector<std::vector<char>> inputs, outputs;
    std::vector<const void*> input_data;
    std::vector<void*> output_data;
    for (const qcc::Port& port : description.inputs) input_data.push_back(inputs.emplace_back(read_input(*path++, port)).data());
    for (const qcc::Port& port : description.outputs) output_data.push_back(outputs.emplace_back(port.bytes).data());

    model.run(input_data, output_data);

    for (const std::vector<char>& output : outputs) {
        std::ofstream file(*path, std::ios::binary);
        if (!file.write(output.data(), output.size()).flush()) throw std::runtime_error(std::string("cannot write ") + *path);
        ++path;
    }
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
}
