// Checks a port's ops against the files of `refimpl vectors`, with only the standard library.
//
//   refimpl vectors -o vectors
//   c++ -std=c++17 examples/check_vectors.cpp -o check_vectors && ./check_vectors vectors
//
// Put your own ops in PORT. Cases for other ops are skipped.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <string>
#include <vector>

// Enough JSON for the manifest and for safetensors headers, whose strings have no escapes.
struct Json {
    std::string text;                // a string, a number, true, false or null
    std::vector<std::string> keys;   // an object's
    std::vector<Json> items;         // an array's or an object's

    explicit Json(std::istream& in) {
        const char first = (in >> std::ws).peek();
        if (first == '"') {
            in >> std::quoted(text);
        } else if (first == '[' || first == '{') {
            in.get();
            while ((in >> std::ws).good() && in.peek() != ']' && in.peek() != '}') {
                if (first == '{') {
                    keys.push_back(Json(in).text);
                    (in >> std::ws).get();  // the colon
                }
                items.emplace_back(in);
                if ((in >> std::ws).peek() == ',') in.get();
            }
            in.get();
        } else {
            do text += in.get();
            while (in.good() && std::string(",]} \n").find(in.peek()) == std::string::npos);
        }
    }
    bool has(const std::string& key) const { return std::count(keys.begin(), keys.end(), key); }
    const Json& operator[](const std::string& key) const {
        return items.at(std::find(keys.begin(), keys.end(), key) - keys.begin());
    }
    double number() const { return std::stod(text); }
};

struct Tensor {
    std::vector<float> values;
    size_t width;  // the length of the last axis
};

struct Case {
    std::string path;
    const Json& options;

    // A safetensors file is 8 bytes of length, a JSON header of that length, and then the data.
    Tensor operator[](const std::string& name) const {
        std::ifstream file(path, std::ios::binary);
        uint64_t length = 0;
        file.read(reinterpret_cast<char*>(&length), 8);
        const Json entry = Json(file)[name];
        const size_t start = entry["data_offsets"].items[0].number(), stop = entry["data_offsets"].items[1].number();
        Tensor tensor{std::vector<float>((stop - start) / 4), size_t(entry["shape"].items.back().number())};
        file.seekg(8 + length + start).read(reinterpret_cast<char*>(tensor.values.data()), stop - start);
        return tensor;
    }
};

std::vector<float> gelu(const Case& given) {
    std::vector<float> y = given["x"].values;
    for (float& x : y) x = x / 2 * (1 + std::erf(x / std::sqrt(2.0f)));
    return y;
}

std::vector<float> softmax(const Case& given) {
    auto [y, width] = given["x"];
    for (auto row = y.begin(); row != y.end(); row += width) {
        float peak = *std::max_element(row, row + width), total = 0;
        for (size_t i = 0; i < width; i++) total += row[i] = std::exp(row[i] - peak);
        for (size_t i = 0; i < width; i++) row[i] /= total;
    }
    return y;
}

std::vector<float> rms_norm(const Case& given) {
    auto [y, width] = given["x"];
    const std::vector<float> gain = given["gain"].values;
    const float eps = given.options["eps"].number();
    for (auto row = y.begin(); row != y.end(); row += width) {
        float squares = 0;
        for (size_t i = 0; i < width; i++) squares += row[i] * row[i];
        for (size_t i = 0; i < width; i++) row[i] *= gain[i] / std::sqrt(squares / width + eps);
    }
    return y;
}

const std::map<std::string, std::vector<float> (*)(const Case&)> PORT = {
    {"gelu", gelu}, {"softmax", softmax}, {"rms_norm", rms_norm}};

int main(int argc, char** argv) {
    const std::string folder = argc > 1 ? argv[1] : ".";
    std::ifstream file(folder + "/manifest.json");
    const Json manifest(file);
    if (!manifest.has("version") || manifest["format"].text != "refimpl-vectors" || manifest["version"].text != "1") {
        std::cerr << folder << " does not hold version 1 of refimpl's vectors\n";
        return 2;
    }
    int passed = 0, failed = 0;
    for (const Json& entry : manifest["cases"].items) {
        if (!entry.has("op") || !PORT.count(entry["op"].text)) continue;
        const Case given{folder + "/" + entry["file"].text, entry["options"]};
        const std::vector<float> got = PORT.at(entry["op"].text)(given), wanted = given["expected.output"].values;
        const double tolerance = entry["outputs"]["expected.output"]["float32"].number();
        const auto close = [&](float a, float b) { return std::abs(a - b) <= tolerance; };  // false for NaN
        if (std::equal(got.begin(), got.end(), wanted.begin(), wanted.end(), close)) {
            passed++;
        } else {
            failed++;
            std::cout << "FAIL " << entry["file"].text << "\n";
        }
    }
    std::cout << passed << " passed, " << failed << " failed\n";
    return failed || !passed;
}
