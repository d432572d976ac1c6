// Decodes the PTX of one kernel into instructions, with the functions that it calls inlined.
#include <algorithm>
#include <map>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "kernel.h"

namespace {

using std::string, std::string_view;
using Words = std::vector<string>;
constexpr size_t ABSENT = string_view::npos;

// Splits a text at any of the separators, and drops empty words.
Words split(string_view text, string_view separators) {
    Words words;
    for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != ABSENT;) {
        const size_t end = text.find_first_of(separators, at);
        words.emplace_back(text.substr(at, end - at));
        at = end;
    }
    return words;
}

// Gives up on the current statement, unless it has a form that the decoder knows.
void expect(bool is_known) {
    if (!is_known) throw std::invalid_argument("unknown");
}

// The size of a type such as "f32" or ".b8".
int bytes_of(const string &type) { return std::stoi(type.substr(type.find_first_of("1368"))) / 8; }

// A declaration such as `.shared .align 8 .b8 scratch[5120]`.
struct Variable {
    string name;
    int bytes, alignment;

    explicit Variable(string_view declaration) {
        Words words = split(declaration, " \t\n[]");
        int count = 1;
        if (std::isdigit(words.back()[0])) count = std::stoi(words.back()), words.pop_back();
        name = words.back(), alignment = bytes_of(words.end()[-2]), bytes = count * alignment;
        if (words[1] == ".align") alignment = std::stoi(words[2]);
    }

    // Places the variable after `used` bytes of a memory space, and returns its address.
    int place(int &used) const {
        const int address = (used + alignment - 1) / alignment * alignment;
        used = address + bytes;
        return address;
    }
};

// The text of a kernel or a function.
struct Definition {
    string_view result, parameters, directives, body;
};

// Finds a definition whose line has the `keyword`, ".entry" or ".func". Declarations do not count.
bool find_definition(string_view ptx, string_view keyword, const string &name, Definition &found) {
    for (size_t at = 0; (at = ptx.find(" " + name + "(", at)) != ABSENT; at++) {
        const size_t line = ptx.rfind('\n', at), open = ptx.find('(', at),
                     close = ptx.find(')', at);
        const size_t start = ptx.find_first_of("{;", close);
        const string_view before = ptx.substr(line, at - line);
        if (before.find(keyword) == ABSENT || ptx[start] == ';') continue;
        const size_t result = std::min(before.find('('), before.size());
        found = {before.substr(result), ptx.substr(open + 1, close - open - 1),
                 ptx.substr(close + 1, start - close - 1), ptx.substr(start)};
        return true;
    }
    return false;
}

class Decoder {
  public:
    Decoder(string_view ptx, Kernel &kernel) : ptx(ptx), kernel(kernel) {}

    void decode_entry(const Definition &entry) {
        for (const string &declaration : split(entry.parameters, ",")) {
            const Variable parameter(declaration);
            parameters[parameter.name] = parameter.place(kernel.parameter_bytes);
        }
        const Words directives = split(entry.directives, " \n,");
        if (!directives.empty() && directives[0] == ".maxntid")
            kernel.max_threads = std::stoi(directives[1]);
        Function function;
        try {
            decode_body(entry.body, function);
        } catch (const std::logic_error &) {
            kernel.unknown = statement;
        }
        kernel.code.push_back({Action::exit});
    }

  private:
    using Names = std::unordered_map<string, int>;

    // The names inside one inlined copy of a function. Braces open further scopes.
    struct Function {
        std::vector<Names> scopes = {{}};
        Names labels;
        std::vector<std::pair<int, string>> branches;  // the instruction, and its label
    };

    string_view ptx, statement;
    Kernel &kernel;
    Function *function = nullptr;
    Instruction next;  // holds the guard and the source line of the statement being decoded
    Names parameters, shared_arrays;              // their addresses
    std::map<uint64_t, int> constants;            // their registers
    std::map<int, std::pair<int, int>> products;  // registers that hold one, with its factors

    // Decodes up to the brace that closes the one at the start of `text`.
    void decode_body(string_view text, Function &own) {
        Function *caller = std::exchange(function, &own);
        size_t at = 0;
        do {
            at = text.find_first_not_of(" \t\n", at);
            const string_view rest = text.substr(at);
            if (rest[0] == '{' || rest[0] == '}') {
                rest[0] == '{' ? own.scopes.push_back({}) : own.scopes.pop_back();
                at++;
                continue;
            }
            const bool is_line = rest.starts_with("//") || rest.starts_with(".loc\t");
            statement = rest.substr(0, rest.find(is_line ? '\n' : rest[0] == '$' ? ':' : ';'));
            at += statement.size() + 1;
            if (!rest.starts_with("//")) decode_statement();
        } while (own.scopes.size() > 1);
        place_label("return");
        for (const auto &[branch, label] : own.branches)
            kernel.code[branch].target = own.labels.at(label);
        function = caller;
    }

    void place_label(const string &label) {
        function->labels[label] = kernel.code.size();
        products.clear();
    }

    void decode_statement() {
        Words words = split(statement, " \t\n,{}()");
        if (words[0][0] == '$') return place_label(words[0]);
        if (words[0][0] == '.') return decode_directive(words);
        next.guard = -1;
        if (words[0][0] == '@') {
            next.is_guard_negated = words[0][1] == '!';
            next.guard = register_of(words[0].substr(1 + next.is_guard_negated));
            words.erase(words.begin());
        }
        decode_instruction(words[0], {words.begin() + 1, words.end()});
    }

    void decode_directive(const Words &words) {
        if (words[0] == ".loc") {
            next.file = std::stoi(words[1]), next.line = std::stoi(words[2]);
        } else if (words[0] == ".reg" || words[0] == ".param") {
            // A range such as %r<9> needs no entry: its registers are made as they are met.
            for (size_t i = 2; i < words.size(); i++)
                function->scopes.back()[words[i]] = kernel.registers++;
        } else {
            expect(words[0] == ".pragma" || words[0] == ".shared");
        }
    }

    int constant(uint64_t bits) {
        const auto [entry, is_new] = constants.try_emplace(bits, kernel.registers);
        if (is_new) kernel.constants.push_back({kernel.registers++, bits});
        return entry->second;
    }

    int shared_address(const string &name) {
        if (!shared_arrays.contains(name)) {
            size_t end = 0, start;
            string_view line;
            do {
                end = ptx.find(" " + name, end + 1);
                expect(end != ABSENT);
                start = ptx.rfind('\n', end);
                line = ptx.substr(start, ptx.find_first_of(";\n", end) - start);
            } while (line.find(".shared ") == ABSENT);
            shared_arrays[name] = line.find(".extern") != ABSENT
                                      ? DYNAMIC_SHARED_START
                                      : Variable(line).place(kernel.static_shared_bytes);
        }
        return shared_arrays[name];
    }

    // The register that holds an operand, which may also be a number or a variable's address.
    int register_of(const string &name) {
        static const Names SPECIAL = {{"%tid.x", THREAD_INDEX},
                                      {"%ctaid.x", BLOCK_INDEX},
                                      {"%ntid.x", BLOCK_SIZE},
                                      {"%nctaid.x", GRID_SIZE}};
        for (auto scope = function->scopes.rbegin(); scope != function->scopes.rend(); scope++)
            if (const auto entry = scope->find(name); entry != scope->end()) return entry->second;
        if (SPECIAL.contains(name)) return SPECIAL.at(name);
        if (name[0] == '%') {
            expect(std::isdigit(name.back()));  // or it is a special register that is not listed
            return function->scopes[0][name] = kernel.registers++;
        }
        if (name.starts_with("0f") || name.starts_with("0d"))
            return constant(std::stoull(name.substr(2), nullptr, 16));
        if (std::isdigit(name[0]) || name[0] == '-') return constant(std::stoull(name, nullptr, 0));
        return constant(parameters.contains(name) ? parameters[name] : shared_address(name));
    }

    // Splits an address such as [%rd1+-8] into its base and its offset.
    static std::pair<string, int64_t> address_of(const string &operand) {
        const Words parts = split(operand, "[+]");
        return {parts[0], parts.size() > 1 ? std::stoll(parts[1]) : 0};
    }

    Instruction &emit(Action action, const std::vector<int> &operands = {}) {
        Instruction &added = kernel.code.emplace_back(next);
        expect(operands.size() <= std::size(added.operands));
        added.action = action;
        std::ranges::copy(operands, added.operands);
        return added;
    }

    void note_write(int result) {
        std::erase_if(products, [&](const auto &entry) {
            return entry.first == result || entry.second.first == result ||
                   entry.second.second == result;
        });
    }

    void emit_arithmetic(const string &opcode, const std::vector<int> &operands) {
        const Arithmetic arithmetic = find_arithmetic(opcode);
        expect(arithmetic);
        emit(Action::compute, operands).arithmetic = arithmetic;
        note_write(operands[0]);
    }

    void emit_branch(const string &label) {
        function->branches.emplace_back(kernel.code.size(), label);
        emit(Action::branch);
        products.clear();
    }

    // ptxas may fuse a product and a sum that name no rounding mode. This guesses that it fuses all
    // those that lie in one basic block.
    void decode_arithmetic(const string &opcode, const std::vector<int> &r) {
        const string name = opcode.substr(0, 3), type = opcode.substr(3);
        const bool may_fuse = type == ".f32" || type == ".f64";
        for (int side = 1; may_fuse && (name == "add" || name == "sub") && side <= 2; side++) {
            if (!products.contains(r[side])) continue;
            const auto [a, b] = products[r[side]];
            const string fused = name == "add" ? "fma.rn"
                                 : side == 1   ? "product_minus"
                                               : "minus_product";
            return emit_arithmetic(fused + type, {r[0], a, b, r[3 - side]});
        }
        emit_arithmetic(opcode, r);
        if (may_fuse && name == "mul" && next.guard < 0 && r[0] != r[1] && r[0] != r[2])
            products[r[0]] = {r[1], r[2]};
    }

    // Decodes `ld` or `st`, whose opcode has been split at its dots.
    void decode_access(const Words &opcode, Words operands) {
        const bool is_load = opcode[0] == "ld";
        const auto [base, offset] = address_of(is_load ? operands.back() : operands.front());
        operands.erase(is_load ? operands.end() - 1 : operands.begin());
        std::vector<int> registers = {register_of(base)};
        for (const string &operand : operands) registers.push_back(register_of(operand));
        if (opcode[1] == "param" && base[0] != '%' && !parameters.contains(base)) {
            // The arguments and the result of an inlined function are kept in registers.
            expect(offset == 0 && operands.size() == 1);
            return emit_arithmetic("mov.b64", {registers[is_load], registers[!is_load]});
        }
        static const std::map<string, Space> SPACES = {
            {"global", Space::global}, {"shared", Space::shared}, {"param", Space::parameter}};
        for (size_t i = 2; i + 1 < opcode.size(); i++)
            expect(opcode[i] == "v2" || opcode[i] == "v4");
        Instruction &access = emit(is_load ? Action::load : Action::store, registers);
        access.space = SPACES.at(opcode[1]), access.offset = offset;
        access.items = operands.size(), access.item_bytes = bytes_of(opcode.back());
        access.is_signed = opcode.back()[0] == 's';
        for (size_t i = 1; is_load && i < registers.size(); i++) note_write(registers[i]);
    }

    void decode_copy(const Words &operands) {
        expect(operands[2] == operands.back());  // a shorter source would be padded with zeros
        const auto [target, offset] = address_of(operands[0]);
        const auto [source, source_offset] = address_of(operands[1]);
        Instruction &copy = emit(Action::copy_async, {register_of(target), register_of(source)});
        copy.offset = offset, copy.source_offset = source_offset;
        copy.item_bytes = std::stoi(operands[2]);
    }

    void decode_increment(const Words &operands) {
        const auto [base, offset] = address_of(operands[1]);
        const int result = register_of(operands[0]);
        const int limit = register_of(operands[2]);
        emit(Action::increment, {result, register_of(base), limit}).offset = offset;
        note_write(result);
    }

    // Inlines a call, whose operands are its result, the function, and its arguments.
    void decode_call(const Words &operands) {
        Definition definition;
        expect(next.guard < 0 && find_definition(ptx, ".func", operands.at(1), definition));
        Function callee;
        Names &names = callee.scopes[0];
        names[split(definition.result, " ()").back()] = register_of(operands[0]);
        const Words declarations = split(definition.parameters, ",");
        for (size_t i = 0; i < declarations.size(); i++)
            names[Variable(declarations[i]).name] = register_of(operands.at(2 + i));
        decode_body(definition.body, callee);
    }

    void decode_instruction(const string &opcode, const Words &operands) {
        if (opcode == "bra" || opcode == "bra.uni") return emit_branch(operands[0]);
        if (opcode == "ret") return emit_branch("return");
        if (opcode == "call.uni") return decode_call(operands);
        if (opcode.starts_with("ld.") || opcode.starts_with("st."))
            return decode_access(split(opcode, "."), operands);
        if (opcode == "cp.async.cg.shared.global") return decode_copy(operands);
        if (opcode == "cp.async.commit_group") return;
        if (opcode == "cp.async.wait_group")
            return expect(operands[0] == "0"), void(emit(Action::wait_for_copies));
        if (opcode == "atom.global.inc.u32") return decode_increment(operands);
        if (opcode == "membar.gl") return void(emit(Action::fence));
        if (opcode == "bar.sync")
            return expect(operands == Words{"0"}), void(emit(Action::barrier));

        std::vector<int> r;
        // A shuffle's second result, after the bar, says that its source lane was in range.
        for (const string &operand : operands)
            r.push_back(register_of(operand.substr(0, operand.find('|'))));
        if (opcode == "bar.red.or.pred") {
            expect(r.size() == 3 && operands[1] == "0");
            emit(Action::barrier_or, {r[0], r[2]});
        } else if (opcode == "shfl.sync.bfly.b32") {
            emit(Action::shuffle_xor, {r[0], r[1], r[2], r[4]});
            note_write(r[0]);
        } else if (opcode.starts_with("mov.") && r.size() == 3 &&
                   statement.find('{') < statement.find(',')) {
            emit_arithmetic(opcode, {r[0], r[2]});
            emit_arithmetic("high" + opcode.substr(3), {r[1], r[2]});
        } else if (opcode.starts_with("mov.") && r.size() > 2) {
            expect(r.size() == 3);
            emit_arithmetic("join" + opcode.substr(3), r);
        } else {
            decode_arithmetic(opcode, r);
        }
    }
};

}  // namespace

bool decode_kernel(string_view ptx, const string &name, Kernel &kernel) {
    Definition entry;
    if (!find_definition(ptx, ".entry", name, entry)) return false;
    Decoder(ptx, kernel).decode_entry(entry);
    return true;
}

string source_file(string_view ptx, int number) {
    const size_t at = ptx.find(".file\t" + std::to_string(number) + " ");
    return at == ABSENT ? "?" : split(ptx.substr(at, ptx.find('\n', at) - at), "/\"").back();
}
