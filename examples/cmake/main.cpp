// Reads the input's elements as text from standard input, and prints the output's:  classify [THREADS]
#include <iostream>
#include <iterator>
#include <string>

#include "model.hpp"

int main(int count, char **arguments) {
    try {
        Model model(count > 1 ? std::stoi(arguments[1]) : 0);
        std::vector<float> input{std::istream_iterator<float>(std::cin), std::istream_iterator<float>()};
        std::cout.precision(9);
        for (float value : model.run(input)) std::cout << value << '\n';
    } catch (const std::exception &error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
